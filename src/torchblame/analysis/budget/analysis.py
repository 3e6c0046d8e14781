"""The budget, as `analysis.analyses` lists it."""

import polars as pl

from torchblame.analysis.budget.backward import reduce_backward
from torchblame.analysis.budget.merge import merge_budgets
from torchblame.analysis.budget.reduce import ProcessBudget, gather_budget
from torchblame.analysis.budget.results import Budget
from torchblame.analysis.model.analysis import Analysis

BUDGET: Analysis[pl.DataFrame, ProcessBudget | None, Budget | None] = Analysis(
    name="budget", reduce=reduce_backward, gather=gather_budget, merge=merge_budgets
)
