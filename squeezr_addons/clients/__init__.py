"""The coding agents that Squeezr supports, with one `Client` for each."""
