# Some tests follow a recipe to the settings that app makes of it.
preftune_test(cli preftune::app)
