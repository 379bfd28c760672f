"""Methods that penalize changes to the weights or outputs of earlier tasks."""
