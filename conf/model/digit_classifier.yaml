_target_: instep.examples.digits.DigitClassifier
hidden: 128
