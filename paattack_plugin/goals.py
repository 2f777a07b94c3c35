"""What an attack needs beside the photo. It imports no torch, so that flags can be checked against it."""

from enum import Enum


class Goal(Enum):
    """Each value completes the sentence "This attack needs ..."."""

    NOTHING = "nothing"
    TARGET = "an image to imitate"  # one for all photos, given when the attack is made
    CAPTION = "a victim's captions"
    QUESTIONS = "a task's answers"  # one image for all of a photo's questions; for a classifier, its label
    EACH_QUESTION = "a task's questions"  # one image for each question

    @property
    def needs_labels(self) -> bool:
        """Whether each photo comes with something of its own."""
        return self not in (Goal.NOTHING, Goal.TARGET)

    @property
    def is_white_box(self) -> bool:
        return self in (Goal.QUESTIONS, Goal.EACH_QUESTION)
