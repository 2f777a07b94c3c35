"""From [0, 1] photos to a model's inputs, differentiably. It knows no tower."""
