"""The fused experts of a mixture of experts, run on the tokens that are routed to each."""
