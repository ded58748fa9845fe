"""What the models of every front end share: their inputs and outputs, how they run, and their use of float16."""
