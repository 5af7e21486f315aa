// Stands in for the header of this name.

#pragma once

inline float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }
