"""SGLang behind the bridge. Only `engine` imports it, so the rest is tested without it."""

from scheduler_bridge.engines.interface import Engine
from scheduler_bridge.settings import SchedulerSettings


def load(settings: SchedulerSettings) -> Engine:
    if settings.engine_url:
        from scheduler_bridge.engines.sglang.attached import AttachedSGLang

        return AttachedSGLang(settings)
    from scheduler_bridge.engines.sglang.engine import SGLangEngine

    return SGLangEngine(settings)
