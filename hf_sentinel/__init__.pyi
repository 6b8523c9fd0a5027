from hf_sentinel.api import diagnose as diagnose
from hf_sentinel.api import preflight as preflight
from hf_sentinel.integrations.callback import Sentinel as Sentinel
from hf_sentinel.integrations.loop import watch as watch
from hf_sentinel.integrations.measurement import PreflightMeasurement as PreflightMeasurement
from hf_sentinel.messages import InputError as InputError
from hf_sentinel.report import Report as Report
from hf_sentinel.report import SentinelError as SentinelError

__version__: str
