"""Every primitive is a step as it stands."""

from tapegraph.runtime.node_work import work_of
from tapegraph.runtime.plan import Planner
from tapegraph.runtime.rounding import is_worth_rounding

PLANNER = Planner(
    select_steps=lambda nodes, target: nodes,
    step_cycles=lambda nodes: [work.cost for work in work_of(nodes)],
    rounds=lambda node, target: is_worth_rounding(node),
)
