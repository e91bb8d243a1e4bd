"""Private CPU optimizations: packed and int8 weights, padding to few shapes, unrolled gradients."""
