"""The peak at another batch size or with modules checkpointed, by replaying one recorded step.

`step` reads its blocks, `shapes` and `scaling` say which of them grow with the batch, `checkpoints`
changes their lifetimes, and `planner` answers the questions.
"""
