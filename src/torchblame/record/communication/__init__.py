"""What passes between ranks. Nothing here talks to another rank, or waits for one."""
