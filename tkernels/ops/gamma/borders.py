"""Where the branches meet and how deep their sums go. A pair is float32, then float64."""

# The small branch takes a < 1 up to this x, and Temme's takes x near a from this a.
SMALL_BELOW = (1.0, 1.25)
TEMME_FROM = (5.0, 12.0)

# Each sum and its derivative have settled to half an ulp by then, on the borders, where they are slowest.
SMALL_DEPTH = (10, 19)
TEMME_DEPTH = (19, 42)
SERIES_DEPTH = (18, 41)
FRACTION_DEPTH = (25, 96)

# Below this, Q(a, x) / a no longer depends on a. So Q is evaluated here and scaled, which keeps 1 / a finite.
MIN_SHAPE = 2.0**-64
# Inside the interval on which expm1 is fitted, and exact in float32.
EXPM1_WITHIN = 0.6875
SMALLEST_NORMAL = (2.0**-126, 2.0**-1022)
# Clearing the bits outside this mask leaves half a significand, so that products of such halves are exact.
HIGH_HALF = (-(1 << 12), -(1 << 27))
