"""scikit-learn estimators. They convert input and call the programs; they hold no model logic."""
