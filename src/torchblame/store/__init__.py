"""The recording: its schema, writer and reader."""
