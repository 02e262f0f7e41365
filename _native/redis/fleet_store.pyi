from pyguard._native.redis.fallback import OutageLedger
from pyguard._native.redis.script_call import Question
from pyguard._native.shm.host import Attachment

class FleetLedger(OutageLedger):
    def __init__(self, attachment: Attachment, timeout: int) -> None: ...
    def answer(self, question: Question, reply: bytes) -> bool: ...
