"""In a TaskTracker: one actor for each node, which runs its slots and owns their map output."""
