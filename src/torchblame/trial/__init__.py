"""`torchblame try`: measures fixes on short, confined runs of the user's own program."""
