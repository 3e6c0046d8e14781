"""The budget, as `analysis.analyses` lists it."""

from torchblame.analysis.budget.merge import merge_budgets
from torchblame.analysis.budget.reduce import (
    ProcessBudget,
    WindowSums,
    gather_budget,
    reduce_budget,
)
from torchblame.analysis.budget.results import Budget
from torchblame.analysis.model.analysis import Analysis

BUDGET: Analysis[WindowSums, ProcessBudget | None, Budget | None] = Analysis(
    name="budget", reduce=reduce_budget, gather=gather_budget, merge=merge_budgets
)
