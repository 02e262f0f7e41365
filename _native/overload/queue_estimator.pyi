from typing import final

@final
class QueueEstimator: ...
