"""The first screen as Markdown, for a pull request or a job's summary."""
