"""One module per model API. Each parses its requests and responses into the types of `models`."""
