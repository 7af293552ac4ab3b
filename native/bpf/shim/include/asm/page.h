// bcc includes this file. The probe needs nothing from it.
