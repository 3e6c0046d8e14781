"""Ways into torch that leave no trace in the program."""
