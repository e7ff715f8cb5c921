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

// DecodeAPIVersions decodes the response to an ApiVersions request of the given version.
func DecodeAPIVersions(frame []byte, version int16) (*kmsg.ApiVersionsResponse, error) {
	resp := kmsg.NewPtrApiVersionsResponse()
	// A broker that does not know the version responds in the layout of v0.
	if len(frame) < 10 || int16(binary.BigEndian.Uint16(frame[8:])) != kerr.UnsupportedVersion.Code {
		resp.Version = version
	}
	return resp, DecodeResponse(frame, resp)
}

// LowerVersions lowers each maximum in resp to MaxVersion and reports whether it changed anything. Minimums
// stay: Kafka 4 advertises Produce v0, which it rejects, because older librdkafka stops compressing otherwise.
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

// UnsupportedAPIVersions returns the response to an ApiVersions request that is newer than MaxVersion. Like a
// broker's, it tells the client which version to try next.
func UnsupportedAPIVersions() *kmsg.ApiVersionsResponse {
	resp := kmsg.NewPtrApiVersionsResponse()
	resp.ErrorCode = kerr.UnsupportedVersion.Code
	resp.ApiKeys = []kmsg.ApiVersionsResponseApiKey{
		{ApiKey: kmsg.ApiVersions.Int16(), MaxVersion: MaxVersion(kmsg.ApiVersions)},
	}
	return resp
}

// NewestVersion returns the newest version of an API that both a broker and kmsg know.
func NewestVersion(broker *kmsg.ApiVersionsResponse, key kmsg.Key) (version int16, ok bool) {
	for _, api := range broker.ApiKeys {
		if api.ApiKey == key.Int16() {
			version = min(api.MaxVersion, key.Request().MaxVersion())
			return version, version >= api.MinVersion
		}
	}
	return 0, false
}

// BrokersRequest returns a Metadata request for the list of brokers and the cluster id, which came with v2. Every
// broker from Kafka 0.10 on knows v1, the first version in which an empty list of topics means none.
func BrokersRequest(broker *kmsg.ApiVersionsResponse) *kmsg.MetadataRequest {
	req := &kmsg.MetadataRequest{Version: 1, Topics: []kmsg.MetadataRequestTopic{}}
	for _, api := range broker.ApiKeys {
		if api.ApiKey == req.Key() {
			req.Version = max(req.Version, api.MinVersion, min(api.MaxVersion, 2))
		}
	}
	return req
}

// RefusesOldProduce reports whether a broker has dropped Produce v0 to v2 (KIP-896). Kafka 4 still advertises
// them, so the old Fetch versions that went with them must tell.
func RefusesOldProduce(broker *kmsg.ApiVersionsResponse) bool {
	return slices.ContainsFunc(broker.ApiKeys, func(api kmsg.ApiVersionsResponseApiKey) bool {
		return api.ApiKey == kmsg.Produce.Int16() && api.MinVersion >= 3 || api.ApiKey == kmsg.Fetch.Int16() && api.MinVersion >= 4
	})
}
