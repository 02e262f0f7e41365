from pyguard._native.host import Attachment
from pyguard._native.outage import OutageLedger
from pyguard._native.question import Question

class FleetLedger(OutageLedger):
    def __init__(self, attachment: Attachment, timeout: int) -> None: ...
    def answer(self, question: Question, reply: bytes) -> bool: ...
