"""What crosses a wire or is stored, and the rules that both sides must apply to it alike.

No Python name in this package is public.
"""
