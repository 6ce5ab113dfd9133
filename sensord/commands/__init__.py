"""One module per command. Module NAME defines `run_NAME`, which only parses options and prints."""
