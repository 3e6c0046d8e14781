"""What a change would gain, from one dependency graph of a step.

`drafting` makes a graph of some of each process's steps, `joining` ties the ranks' graphs together
and adds the workers, and `model` replays them with some of their work scaled.
"""
