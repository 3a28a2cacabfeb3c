/* ompi/op/op.h includes this header, which is not installed. Only its inline code needs it. */
#pragma once
#define OMPI_INT_2_FINT(number) (number)
