_target_: instep.strategies.DataParallel
