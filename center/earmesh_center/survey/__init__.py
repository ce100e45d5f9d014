"""The self-survey: the nodes' poses from ordinary sound."""
