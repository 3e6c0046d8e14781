"""Works out nesting, backward links, phases and blame."""
