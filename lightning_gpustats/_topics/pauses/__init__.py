"""What holds the training thread up behind the loop's back: garbage, compiling and debugging."""
