"""The proxy as an operating system process: its state files, start and stop, autostart and updates."""
