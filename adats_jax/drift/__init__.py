"""All that happens after the fit: `monitor`, `adapt` and the tracker."""
