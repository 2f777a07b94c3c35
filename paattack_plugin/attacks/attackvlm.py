from ..encoders import Session
from ..encoders.session import Reader
from .drift import DriftAttack


class AttackVLM(DriftAttack):
    """The paper's AttackVLM-ii: lowers the cosine of the class or pooled embedding to the clean one."""

    mixes_sizes = True

    def reader(self, session: Session) -> Reader:
        return session.view_embeddings
