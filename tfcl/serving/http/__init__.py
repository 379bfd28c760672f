"""`tfcl serve`: a FastAPI application that predicts and learns."""
