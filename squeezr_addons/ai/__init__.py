"""Optional compression by a language model, with its guards and limits. `compressor.Compressor` is the entry point."""
