"""Methods that accumulate statistics of the data and solve for the classifier in closed form."""
