"""What a merged kernel needs besides, if it holds narrow matmuls: plans, a launch, and the order of its source."""
