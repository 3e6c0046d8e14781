"""Where the time goes: by line, module, operator and step."""
