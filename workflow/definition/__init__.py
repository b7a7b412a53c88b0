"""What engineers write flows with, and the checks that a flow passes when it loads."""
