"""Signs that a white-box figure is too high, each with what to do. It imports no torch."""

ZERO_GRADIENT = "zero-gradient"
RANDOM_OUTPUTS = "random-outputs"
STILL_RISING = "still-rising"
UNBOUNDED_FAILS = "unbounded-fails"
SEARCH_WINS = "search-wins"
IDENTITY_GRADIENT = "identity-gradient"

# These say that the attack may not have worked at all, and not only that it could have gone further.
OF_MASKING = (ZERO_GRADIENT, SEARCH_WINS, IDENTITY_GRADIENT)

SIGNS = {
    ZERO_GRADIENT: "A gradient was zero everywhere. Move any step that is not differentiable, such as rounding, "
    "out of the model and into a Defence with a smooth stand-in.",
    RANDOM_OUTPUTS: "The victim's outputs differ between equal calls, so each gradient saw only one draw. Turn the "
    "randomness off if it is not meant; otherwise raise the steps until the figure stops falling.",
    STILL_RISING: "The loss was still rising when the long run ended. Raise the steps.",
    UNBOUNDED_FAILS: "A question survived an attack with no bound on it. Either the victim answers it without "
    "looking at the image, or the gradient misleads; check the victim's loss and any defence's stand-in.",
    SEARCH_WINS: "A search without gradients broke a question that the gradients did not, so they are masked. Give "
    "the step that masks them a smooth stand-in, as a Defence, and do not publish this figure.",
    IDENTITY_GRADIENT: "A question survived behind a defence of your own that has no gradient, so the attack only "
    "had the identity's. Give the defence a smooth stand-in: Defence(apply, smooth).",
}
