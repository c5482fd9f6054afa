"""An engine without a model, for load and fault tests. It costs nothing, or a stated time."""

from scheduler_bridge import model_files
from scheduler_bridge.engines.sim.engine import Sim
from scheduler_bridge.settings import SchedulerSettings


def load(settings: SchedulerSettings) -> Sim:
    return Sim(settings, model_files.fetch(settings.model, settings.revision))
