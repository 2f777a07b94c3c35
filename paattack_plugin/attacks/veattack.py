from ..encoders import Session
from ..encoders.session import Reader
from .drift import DriftAttack


class VEAttack(DriftAttack):
    """Lowers the mean cosine of the patch tokens to the clean ones (Eq. 3 of the PA-Attack paper)."""

    mixes_sizes = True

    def reader(self, session: Session) -> Reader:
        return session.view_layers
