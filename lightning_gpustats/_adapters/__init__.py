"""One folder for each kind of loop. An adapter marks that loop's phases on the tape, and speaks its words."""
