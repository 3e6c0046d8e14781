"""The rules about memory."""

from torchblame.analysis.findings.memory import cycles, host_leak, tensor_leak, worker_copies
from torchblame.analysis.findings.memory.peak import PEAK_RULES

# Their savings are bytes a step. The other rules' are bytes once.
LEAK_RULES = (tensor_leak, host_leak, cycles)
MEMORY_RULES = (*LEAK_RULES, worker_copies, *PEAK_RULES)
MEMORY_IDS = [rule.ID for rule in MEMORY_RULES]
