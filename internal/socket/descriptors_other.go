//go:build !unix

package socket

import "math"

func readDescriptorLimit() int { return math.MaxInt32 }
