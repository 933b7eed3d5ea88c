"""Every primitive is a step as it stands."""

from tapegraph.runtime.node_work import work_of
from tapegraph.runtime.plan import Planner

PLANNER = Planner(
    select_steps=lambda nodes, target: nodes, step_cycles=lambda nodes: [work.cost for work in work_of(nodes)]
)
