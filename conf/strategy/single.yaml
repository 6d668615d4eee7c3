_target_: instep.strategies.Strategy
compile: null
