"""The one engine that turns rules' claims into an account and a verdict, for runs and traces alike."""
