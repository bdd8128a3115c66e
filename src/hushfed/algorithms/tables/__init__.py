"""Private statistics, scaling, boosted trees and evaluation, all from noised sums."""
