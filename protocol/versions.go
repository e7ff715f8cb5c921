package protocol

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// readable holds the newest known version of each API whose contents the proxy must read.
var readable = func() map[kmsg.Key]int16 {
	versions := map[kmsg.Key]int16{kmsg.ApiVersions: kmsg.ApiVersions.Request().MaxVersion()}
	for key := range addressesSince {
		versions[key] = key.Request().MaxVersion()
	}
	return versions
}()

// MaxVersion returns the newest version of an API that may pass through the proxy. An API that it need not
// read, a vendor's own included, passes at any version.
func MaxVersion(key kmsg.Key) int16 {
	if version, ok := readable[key]; ok {
		return version
	}
	return math.MaxInt16
}

// DecodeAPIVersions decodes the answer to an ApiVersions request of the given version.
func DecodeAPIVersions(frame []byte, version int16) (*kmsg.ApiVersionsResponse, error) {
	resp := kmsg.NewPtrApiVersionsResponse()
	// A broker that does not know the version answers in the layout of v0.
	if len(frame) < 10 || int16(binary.BigEndian.Uint16(frame[8:])) != kerr.UnsupportedVersion.Code {
		resp.Version = version
	}
	return resp, DecodeResponse(frame, resp)
}

// LowerVersions lowers each maximum in resp to MaxVersion and reports whether it changed anything. Minimums
// stay: Kafka 4 advertises Produce v0, which it refuses, because older librdkafka stops compressing otherwise.
func LowerVersions(resp *kmsg.ApiVersionsResponse) (changed bool) {
	for i := range resp.ApiKeys {
		api := &resp.ApiKeys[i]
		if most := MaxVersion(kmsg.Key(api.ApiKey)); api.MaxVersion > most {
			api.MaxVersion, changed = most, true
		}
	}
	if changed {
		resp.ApiKeys = slices.DeleteFunc(resp.ApiKeys, func(api kmsg.ApiVersionsResponseApiKey) bool {
			return api.MinVersion > api.MaxVersion
		})
	}
	return changed
}

// UnsupportedAPIVersions returns the answer to an ApiVersions request that is newer than MaxVersion. Like a
// broker's, it tells the client which version to try next.
func UnsupportedAPIVersions() *kmsg.ApiVersionsResponse {
	resp := kmsg.NewPtrApiVersionsResponse()
	resp.ErrorCode = kerr.UnsupportedVersion.Code
	resp.ApiKeys = []kmsg.ApiVersionsResponseApiKey{
		{ApiKey: kmsg.ApiVersions.Int16(), MaxVersion: MaxVersion(kmsg.ApiVersions)},
	}
	return resp
}
